"""The part of watching that runs in every rank: sampling the script, and recording its calls for a trace."""
