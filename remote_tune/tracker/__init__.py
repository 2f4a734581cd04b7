"""Matches trials to boards."""
