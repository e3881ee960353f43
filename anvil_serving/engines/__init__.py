"""What each model server tells about itself: readiness, admission, counters, known failures."""
