"""Estimators with scikit-learn's interface: evolved networks, and symbolic regression."""
