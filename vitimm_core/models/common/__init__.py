"""What the estimators share, including everything that prediction needs."""
