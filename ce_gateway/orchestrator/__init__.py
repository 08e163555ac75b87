"""The orchestrator's listener: Livepeer's routes over runners, sessions and trickle."""
