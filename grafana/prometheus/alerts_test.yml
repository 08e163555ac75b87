# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: GatewayDown - one that stays down, not one that restarts
    interval: 1m
    input_series:
      - { series: 'up{job="ce-gateway",instance="a"}', values: "1 0x10" }
      - { series: 'up{job="ce-gateway",instance="b"}', values: "1 1 1 1 0 0 1x5" }
    alert_rule_test:
      - alertname: GatewayDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: "critical", job: "ce-gateway", instance: "a" }
            exp_annotations: { summary: "Prometheus cannot reach a." }

  - name: DependencyFailing - names the one that fails
    interval: 1m
    input_series:
      - { series: 'livepeer_ready{dependency="blocks"}', values: "1 0x10" }
      - { series: 'livepeer_ready{dependency="tickets"}', values: "1 0x10" }
      - { series: 'livepeer_ready{dependency="store"}', values: "1x11" }
    alert_rule_test:
      - alertname: DependencyFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: "critical", dependency: "blocks" }
            exp_annotations: { summary: "blocks is failing; /readyz says why." }

  - name: EventLoopLagging - half of the time lost, not a hundredth
    interval: 1m
    input_series:
      - { series: 'livepeer_event_loop_lag_seconds_sum{instance="a"}', values: "0+30x15" }
      - { series: 'livepeer_event_loop_lag_seconds_sum{instance="b"}', values: "0+0.6x15" }
    alert_rule_test:
      - alertname: EventLoopLagging
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: "warning", instance: "a" }
            exp_annotations: { summary: "The gateway is short of CPU, or a plugin is blocking it." }

  - name: PluginFailing - a new error, not an old one
    interval: 1m
    input_series:
      - { series: 'livepeer_plugin_errors_total{plugin="a",hook="request"}', values: "0x8 1x2" }
      - { series: 'livepeer_plugin_errors_total{plugin="b",hook="request"}', values: "0 3x10" }
    alert_rule_test:
      - alertname: PluginFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: "warning", plugin: "a", hook: "request" }
            exp_annotations: { summary: "Plugin a raises in request; see the log." }

  - name: AppFailing - the fault of an app, not of its clients
    interval: 1m
    input_series:
      - { series: 'livepeer_app_calls_total{app="a",outcome="success"}', values: "0+90x15" }
      - { series: 'livepeer_app_calls_total{app="a",outcome="timeout"}', values: "0+10x15" }
      - { series: 'livepeer_app_calls_total{app="b",outcome="success"}', values: "0+50x15" }
      - { series: 'livepeer_app_calls_total{app="b",outcome="app_error"}', values: "0+1x15" }
      - { series: 'livepeer_app_calls_total{app="b",outcome="refused"}', values: "0+50x15" }
    alert_rule_test:
      - alertname: AppFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: "warning", app: "a" }
            exp_annotations: { summary: "More than 5% of the calls to a fail." }

  - name: AppHasNoRunner - its last runner left or is unhealthy
    interval: 1m
    input_series:
      - { series: 'livepeer_runner_ready{app="a",runner_id="1"}', values: "1x3 stale" }
      - { series: 'livepeer_runner_ready{app="b",runner_id="2"}', values: "1x3 0x12" }
      - { series: 'livepeer_runner_ready{app="c",runner_id="3"}', values: "1x3 stale" }
      - { series: 'livepeer_runner_ready{app="c",runner_id="4"}', values: "1x15" }
    alert_rule_test:
      - alertname: AppHasNoRunner
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: "critical", app: "a" }
            exp_annotations: { summary: "No runner of a is ready." }
          - exp_labels: { severity: "critical", app: "b" }
            exp_annotations: { summary: "No runner of b is ready." }

  - name: AppHasNoRunner - an app at the root that has never had one up
    interval: 1m
    input_series:
      - { series: 'livepeer_app_runners_up{app="a"}', values: "0x20" }
      - { series: 'livepeer_app_runners_up{app="b"}', values: "1x20" }
      - { series: 'livepeer_runner_ready{app="b",runner_id="1"}', values: "1x20" }
    alert_rule_test:
      - alertname: AppHasNoRunner
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: "critical", app: "a" }
            exp_annotations: { summary: "No runner of a is ready." }

  - name: RunnerDown - not one that is draining, or back
    interval: 1m
    input_series:
      - { series: 'livepeer_runner_hindered{app="a",runner_id="1",state="down"}', values: "1x10" }
      - { series: 'livepeer_runner_hindered{app="a",runner_id="2",state="draining"}', values: "1x10" }
      - { series: 'livepeer_runner_hindered{app="a",runner_id="3",state="down"}', values: "1x5 0x5" }
    alert_rule_test:
      - alertname: RunnerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: "warning", app: "a", runner_id: "1", state: "down" }
            exp_annotations: { summary: "Runner 1 is down; `ce-gateway status` says why." }

  - name: RunnerFailingOver - lasting failovers, not one crash
    interval: 1m
    input_series:
      - { series: 'livepeer_app_failovers_total{app="a",runner_id="1"}', values: "0+1x20" }
      - { series: 'livepeer_app_failovers_total{app="a",runner_id="2"}', values: "0x17 4x3" }
    alert_rule_test:
      - alertname: RunnerFailingOver
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", app: "a", runner_id: "1" }
            exp_annotations: { summary: "Calls keep having to leave runner 1." }

  - name: QueueSlow - long waits, not many short ones
    interval: 1m
    input_series:
      - { series: 'livepeer_app_queue_wait_seconds_sum{app="a"}', values: "0+40x20" }
      - { series: 'livepeer_app_queue_wait_seconds_count{app="a"}', values: "0+2x20" }
      - { series: 'livepeer_app_queue_wait_seconds_sum{app="b"}', values: "0+400x20" }
      - { series: 'livepeer_app_queue_wait_seconds_count{app="b"}', values: "0+900x20" }
    alert_rule_test:
      - alertname: QueueSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", app: "a" }
            exp_annotations: { summary: "Calls to a wait for over 10 s; add capacity." }

  - name: X402Paused - a lasting pause, not a short one
    interval: 1m
    input_series:
      - { series: 'livepeer_x402_paused{instance="a"}', values: "1x10" }
      - { series: 'livepeer_x402_paused{instance="b"}', values: "0x8 1x2" }
    alert_rule_test:
      - alertname: X402Paused
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: "critical", instance: "a" }
            exp_annotations: { summary: "x402 takes no payments, since its facilitator does not settle; /status says why." }

  - name: AppFull - lasting refusals, not a burst
    interval: 1m
    input_series:
      - { series: 'livepeer_session_reservations_total{app="a",outcome="full"}', values: "0+1x20" }
      - { series: 'livepeer_session_reservations_total{app="b",outcome="full"}', values: "0x17 90x3" }
    alert_rule_test:
      - alertname: AppFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", app: "a" }
            exp_annotations: { summary: "Clients of a keep being turned away; add capacity." }

  - name: DiscoverySourceLost - in either role, once its inventory is gone
    interval: 1m
    input_series:
      - { series: 'livepeer_discovery_source_state{source_index="0",state="evicted"}', values: "1x20" }
      - { series: 'livepeer_discovery_source_state{source_index="1",state="retained"}', values: "1x20" }
      - { series: 'livepeer_signer_discovery_source_state{source_index="2",state="uninitialized"}', values: "1x20" }
    alert_rule_test:
      - alertname: DiscoverySourceLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", source_index: "0", state: "evicted" }
            exp_annotations: { summary: "Source 0 does not answer; the log has its URL." }
          - exp_labels: { severity: "warning", source_index: "2", state: "uninitialized" }
            exp_annotations: { summary: "Source 2 does not answer; the log has its URL." }

  - name: RailNotSelling - the rail that has stopped, and no other dependency
    interval: 1m
    input_series:
      - { series: 'livepeer_ready{dependency="tickets"}', values: "1 0x10" }
      - { series: 'livepeer_ready{dependency="credits"}', values: "1x11" }
      - { series: 'livepeer_ready{dependency="outbox"}', values: "1 0x10" }
    alert_rule_test:
      - alertname: RailNotSelling
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: "critical", dependency: "tickets" }
            exp_annotations: { summary: "A rail takes no payments because of tickets; /readyz says why." }

  - name: GasMoneyLow - gas for 99 redemptions, not for 100
    interval: 1m
    input_series:
      - { series: 'livepeer_ticket_redeemer_balance_wei{instance="a"}', values: "990x20" }
      - { series: 'livepeer_ticket_redemption_cost_wei{instance="a"}', values: "10x20" }
      - { series: 'livepeer_ticket_redeemer_balance_wei{instance="b"}', values: "1000x20" }
      - { series: 'livepeer_ticket_redemption_cost_wei{instance="b"}', values: "10x20" }
    alert_rule_test:
      - alertname: GasMoneyLow
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", instance: "a" }
            exp_annotations: { summary: "The redeeming key has gas for fewer than 100 redemptions; send it ETH." }

  - name: RedemptionStalled - winners wait and no replica redeems any
    interval: 1m
    input_series:
      - { series: 'livepeer_unredeemed_value{job="a",rail="tickets"}', values: "5x90" }
      - { series: 'livepeer_ticket_redeemed_value_total{job="a"}', values: "7x90" }
      - { series: 'livepeer_unredeemed_value{job="b",rail="tickets",instance="1"}', values: "5x90" }
      - { series: 'livepeer_ticket_redeemed_value_total{job="b",instance="2"}', values: "0+1x90" }
    alert_rule_test:
      - alertname: RedemptionStalled
        eval_time: 90m
        exp_alerts:
          - exp_labels: { severity: "critical", job: "a", rail: "tickets" }
            exp_annotations: { summary: "Winning tickets are not being redeemed; ce-gateway chain says why." }

  - name: WinnerLost - expired, not confirmed
    interval: 1m
    input_series:
      - { series: 'livepeer_ticket_redemptions_total{outcome="expired"}', values: "0x5 1x5" }
      - { series: 'livepeer_ticket_redemptions_total{outcome="confirmed"}', values: "0+1x10" }
    alert_rule_test:
      - alertname: WinnerLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: "critical", outcome: "expired" }
            exp_annotations: { summary: "A winning ticket paid nothing: expired." }

  - name: CreditChannelLost - lost, not confirmed
    interval: 1m
    input_series:
      - { series: 'livepeer_credit_channel_closes_total{outcome="lost"}', values: "0x5 1x5" }
      - { series: 'livepeer_credit_channel_closes_total{outcome="confirmed"}', values: "0+1x10" }
    alert_rule_test:
      - alertname: CreditChannelLost
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: "critical", outcome: "lost" }
            exp_annotations: { summary: "A credit channel ended before its last receipt was paid." }

  - name: FacilitatorFailing - half of the proofs, not one in a hundred
    interval: 1m
    input_series:
      - { series: 'livepeer_x402_verifications_total{instance="a", outcome="valid"}', values: "0+10x20" }
      - { series: 'livepeer_x402_verifications_total{instance="a", outcome="unavailable"}', values: "0+10x20" }
      - { series: 'livepeer_x402_verifications_total{instance="b", outcome="valid"}', values: "0+100x20" }
      - { series: 'livepeer_x402_verifications_total{instance="b", outcome="unavailable"}', values: "0+1x20" }
    alert_rule_test:
      - alertname: FacilitatorFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "critical", instance: "a" }
            exp_annotations: { summary: "The x402 facilitator gives no verdict on proofs, so their payers get 503." }

  - name: SettlementsFailing - half of them, not one in a hundred
    interval: 1m
    input_series:
      - { series: 'livepeer_x402_settlements_total{instance="a", outcome="settled"}', values: "0+10x20" }
      - { series: 'livepeer_x402_settlements_total{instance="a", outcome="refused"}', values: "0+10x20" }
      - { series: 'livepeer_x402_settlements_total{instance="b", outcome="settled"}', values: "0+100x20" }
      - { series: 'livepeer_x402_settlements_total{instance="b", outcome="refused"}', values: "0+1x20" }
    alert_rule_test:
      - alertname: SettlementsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", instance: "a" }
            exp_annotations: { summary: "The app is working for x402 payments that then do not settle." }

  - name: SettlementUnknown - one that stays, not one that the chain resolves
    interval: 1m
    input_series:
      - { series: 'livepeer_x402_unknown_settlements{instance="a"}', values: "1x20" }
      - { series: 'livepeer_x402_unknown_settlements{instance="b"}', values: "0x15 1x5" }
    alert_rule_test:
      - alertname: SettlementUnknown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", instance: "a" }
            exp_annotations: { summary: "An x402 payer may have paid for nothing; see GET /api/x402/unknown." }

  - name: CardPaymentToReview - one that waits, not one that is new or reviewed
    interval: 1m
    input_series:
      - { series: 'livepeer_stripe_payments_to_review{instance="a"}', values: "1x20" }
      - { series: 'livepeer_stripe_payments_to_review{instance="b"}', values: "0x18 1x1" }
      - { series: 'livepeer_stripe_payments_to_review{instance="c"}', values: "1x10 0x9" }
    alert_rule_test:
      - alertname: CardPaymentToReview
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", instance: "a" }
            exp_annotations: { summary: "A card payment is disputed or was not credited; run ce-gateway card list --review." }

  - name: StripeFailing - a fault that lasts, not one that is new or over
    interval: 1m
    input_series:
      - { series: 'livepeer_stripe_failing{instance="a"}', values: "1x20" }
      - { series: 'livepeer_stripe_failing{instance="b"}', values: "0x18 1x1" }
      - { series: 'livepeer_stripe_failing{instance="c"}', values: "1x10 0x9" }
    alert_rule_test:
      - alertname: StripeFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: "warning", instance: "a" }
            exp_annotations: { summary: "Calls to Stripe fail, so payments or disputes may be waiting; /status says why." }

  - name: SignerDepositRunningOut - hours left, not weeks
    interval: 1m
    input_series:
      - { series: 'livepeer_signer_deposit_wei{instance="a"}', values: "600-1x30" }
      - { series: 'livepeer_signer_deposit_wei{instance="b"}', values: "60000-1x30" }
    alert_rule_test:
      - alertname: SignerDepositRunningOut
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: "warning", instance: "a" }
            exp_annotations: { summary: "At this rate the signer's deposit is gone within a day." }

  - name: CertificateExpiring - a tenth of its life left, not a third
    interval: 1m
    input_series:
      - { series: 'livepeer_certificate_expiry_timestamp_seconds{instance="a"}', values: "9000x15" }
      - { series: 'livepeer_certificate_lifetime_seconds{instance="a"}', values: "90000x15" }
      - { series: 'livepeer_certificate_expiry_timestamp_seconds{instance="b"}', values: "30000x15" }
      - { series: 'livepeer_certificate_lifetime_seconds{instance="b"}', values: "90000x15" }
    alert_rule_test:
      - alertname: CertificateExpiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: "critical", instance: "a" }
            exp_annotations: { summary: "The certificate has not been renewed; `ce-gateway attention` says why." }

  - name: OutboxStale - an event that keeps waiting
    interval: 1m
    input_series:
      - { series: 'livepeer_signer_kafka_oldest_event_age_seconds{instance="a"}', values: "0+60x15" }
      - { series: 'livepeer_signer_kafka_oldest_event_age_seconds{instance="b"}', values: "2x15" }
    alert_rule_test:
      - alertname: OutboxStale
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: "warning", instance: "a" }
            exp_annotations: { summary: "Accounting events are not reaching Kafka." }

  - name: OutboxNearlyFull - nine tenths, not half
    interval: 1m
    input_series:
      - { series: 'livepeer_signer_kafka_pending_bytes{instance="a"}', values: "90" }
      - { series: 'livepeer_signer_kafka_outbox_max_bytes{instance="a"}', values: "100" }
      - { series: 'livepeer_signer_kafka_pending_bytes{instance="b"}', values: "50" }
      - { series: 'livepeer_signer_kafka_outbox_max_bytes{instance="b"}', values: "100" }
    alert_rule_test:
      - alertname: OutboxNearlyFull
        eval_time: 0m
        exp_alerts:
          - exp_labels: { severity: "critical", instance: "a" }
            exp_annotations: { summary: "The signer refuses payments once its outbox is full." }
