kind: cnn
