kind: mlp
