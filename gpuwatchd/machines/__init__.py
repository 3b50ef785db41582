"""Telling machines apart, so that each keeps its own state where several share a folder."""
