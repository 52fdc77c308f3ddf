"""Learning-rate schedules, for `--lr-scheduler`."""
