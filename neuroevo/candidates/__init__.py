"""Making the models that may become stages: evolved networks, scikit-learn models, and their ensembles."""
