groups:
  - name: ce-gateway-health
    rules:
      - alert: GatewayDown
        expr: up{job="ce-gateway"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus cannot reach {{ $labels.instance }}."

      - alert: DependencyFailing
        expr: livepeer_ready{dependency!~"tickets|chain|rate|credits"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dependency }} is failing; /readyz says why."

      - alert: EventLoopLagging
        # Time lost, not a quantile: a long stall is a single observation.
        expr: rate(livepeer_event_loop_lag_seconds_sum[5m]) > 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The gateway is short of CPU, or a plugin is blocking it.

      - alert: PluginFailing
        expr: rate(livepeer_plugin_errors_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Plugin {{ $labels.plugin }} raises in {{ $labels.hook }}; see the log."

  - name: ce-gateway-fleet
    rules:
      - alert: AppFailing
        expr: >-
          sum by (app) (rate(livepeer_app_calls_total{outcome=~"app_error|broken|closed|denied|malformed|timeout|tls|unreachable"}[5m]))
          / sum by (app) (rate(livepeer_app_calls_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "More than 5% of the calls to {{ $labels.app }} fail."

      - alert: AppHasNoRunner
        # A runner that leaves takes its series along, so look at what was ready in the last hour.
        expr: >-
          (max by (app) (max_over_time(livepeer_runner_ready[1h])) == 1
          or max by (app) (livepeer_app_runners_up))
          unless max by (app) (livepeer_runner_ready) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No runner of {{ $labels.app }} is ready."

      - alert: RunnerDown
        expr: max by (app, runner_id, state) (livepeer_runner_hindered{state=~"down|unhealthy"}) == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Runner {{ $labels.runner_id }} is {{ $labels.state }}; `ce-gateway status` says why."

      - alert: RunnerFailingOver
        expr: sum by (app, runner_id) (rate(livepeer_app_failovers_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Calls keep having to leave runner {{ $labels.runner_id }}."

      - alert: QueueSlow
        expr: >-
          sum by (app) (rate(livepeer_app_queue_wait_seconds_sum[5m]))
          / sum by (app) (rate(livepeer_app_queue_wait_seconds_count[5m])) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Calls to {{ $labels.app }} wait for over 10 s; add capacity."

      - alert: AppFull
        expr: sum by (app) (rate(livepeer_session_reservations_total{outcome="full"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Clients of {{ $labels.app }} keep being turned away; add capacity."

      - alert: DiscoverySourceLost
        expr: >-
          livepeer_discovery_source_state{state=~"evicted|uninitialized"} == 1
          or livepeer_signer_discovery_source_state{state=~"evicted|uninitialized"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Source {{ $labels.source_index }} does not answer; the log has its URL."

  - name: ce-gateway-money
    rules:
      - alert: RailNotSelling
        expr: livepeer_ready{dependency=~"tickets|chain|rate|credits"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "A rail takes no payments because of {{ $labels.dependency }}; /readyz says why."

      - alert: X402Paused
        expr: max_over_time(livepeer_x402_paused[1m]) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "x402 takes no payments, since its facilitator does not settle; /status says why."

      - alert: GasMoneyLow
        expr: livepeer_ticket_redeemer_balance_wei < 100 * livepeer_ticket_redemption_cost_wei
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The redeeming key has gas for fewer than 100 redemptions; send it ETH.

      - alert: RedemptionStalled
        expr: >-
          min_over_time(livepeer_unredeemed_value{rail="tickets"}[1h]) > 0
          unless on (job) increase(livepeer_ticket_redeemed_value_total[1h]) > 0
        for: 1h
        labels: { severity: critical }
        annotations:
          summary: Winning tickets are not being redeemed; ce-gateway chain says why.

      - alert: WinnerLost
        expr: increase(livepeer_ticket_redemptions_total{outcome=~"expired|reverted"}[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "A winning ticket paid nothing: {{ $labels.outcome }}."

      - alert: CreditChannelLost
        expr: increase(livepeer_credit_channel_closes_total{outcome="lost"}[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: A credit channel ended before its last receipt was paid.

      - alert: FacilitatorFailing
        expr: >-
          sum without (outcome) (rate(livepeer_x402_verifications_total{outcome="unavailable"}[5m]))
          / sum without (outcome) (rate(livepeer_x402_verifications_total[5m])) > 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The x402 facilitator gives no verdict on proofs, so their payers get 503.

      - alert: SettlementsFailing
        expr: >-
          sum without (outcome) (rate(livepeer_x402_settlements_total{outcome!="settled"}[15m]))
          / sum without (outcome) (rate(livepeer_x402_settlements_total[15m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The app is working for x402 payments that then do not settle.

      - alert: SettlementUnknown
        expr: livepeer_x402_unknown_settlements > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: An x402 payer may have paid for nothing; see GET /api/x402/unknown.

      - alert: CardPaymentToReview
        expr: livepeer_stripe_payments_to_review > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A card payment is disputed or was not credited; run ce-gateway card list --review.

      - alert: StripeFailing
        expr: livepeer_stripe_failing > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Calls to Stripe fail, so payments or disputes may be waiting; /status says why.

      - alert: CertificateExpiring
        expr: livepeer_certificate_expiry_timestamp_seconds - time() < livepeer_certificate_lifetime_seconds / 6
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The certificate has not been renewed; `ce-gateway attention` says why.

      - alert: SignerDepositRunningOut
        expr: predict_linear(livepeer_signer_deposit_wei[6h], 86400) <= 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: At this rate the signer's deposit is gone within a day.

      - alert: OutboxStale
        expr: livepeer_signer_kafka_oldest_event_age_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Accounting events are not reaching Kafka.

      - alert: OutboxNearlyFull
        expr: livepeer_signer_kafka_pending_bytes / livepeer_signer_kafka_outbox_max_bytes > 0.8
        labels: { severity: critical }
        annotations:
          summary: The signer refuses payments once its outbox is full.
