"""Plays seeded random sequences of raw API calls on two servers and compares what they say."""
