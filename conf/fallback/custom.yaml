kind: custom
model:
  _target_: ???
transform:
  _target_: null
