# Stripe's own mock, which checks requests against the API's description.
sh .ci/go-install.sh stripe-mock github.com/stripe/stripe-mock@v0.208.0
