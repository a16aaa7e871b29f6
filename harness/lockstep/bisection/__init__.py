"""`lockstep bisect`: the release, commit or option that brought a failure."""
