"""Measuring a cascade: its latency, energy and operations, and its error on new rows."""
