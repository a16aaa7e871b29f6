"""The one engine: `Runners` run a call on every backend, and `Judged` holds the verdicts on it."""
