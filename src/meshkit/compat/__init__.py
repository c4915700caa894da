"""Adapters for the libraries that meshkit replaces. Each is thin, and uses the public verbs and `meshkit.internal`."""
