"""Provoking failures in workers, to show that each is caught."""
