"""Raising, renewing and clearing conditions."""
