"""The models of scikit-learn and its kin: trees, look-ups and maps."""
