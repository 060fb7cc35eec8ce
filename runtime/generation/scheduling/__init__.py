"""Share one key-value cache among concurrent requests."""
