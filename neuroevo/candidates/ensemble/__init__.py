"""Diverse member selection and the GP combiner."""
