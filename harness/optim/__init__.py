"""Makes any optimizer, under any pattern of backward calls, step as a serial loop would."""
