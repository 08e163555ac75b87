"""Livepeer's routes: heartbeats, sessions, callbacks, trickle and generated proxies."""
