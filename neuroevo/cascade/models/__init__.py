"""The models that a cascade can hold besides evolved nets.

- Built in: `dense` (the fallback networks and their small rivals) and `families` (neighbours and trees).
- The user's own: `custom` builds one, `frozen` calls it, `vetting` checks it, and `probe` recognises it
  later.
- From the Hugging Face hub: `hub` and the `hub_*` modules.
"""
