"""A task's rounds and its ledger, apart from how messages travel."""
