"""The cascade: its stages and routing, the choice of stages, their certification, and the audit in service.

A *row* is one input. The *fallback* is the model that the cascade stands in front of. A stage answers a row
if its *margin*, the gap between its two best scores, reaches its threshold, and otherwise *defers* the row to
the next stage. A *harm* is a wrong answer from a stage on a row that the fallback gets right, and a *rescue*
is the reverse. Under `max_disagreement` the fallback's answers are the labels, so every difference is a harm.
For a fallback whose answer is not its top class, an `OutputSpec` defines the margin and what a difference is.
"""
