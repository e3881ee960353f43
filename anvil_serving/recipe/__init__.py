"""The recipe format: models, loading, patches."""
