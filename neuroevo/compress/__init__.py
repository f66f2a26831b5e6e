"""Cheaper copies of the fallback, which compete as stages."""
