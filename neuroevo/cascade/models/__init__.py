"""The models that a cascade can hold beside evolved graphs: built-in networks and the user's own."""
