"""Ubuntu's rule on user namespaces, systemd's delegation and the service's unit. ``make test-systemd``.

These tests make users, load AppArmor policy and start units, so they run only in the emulated machine. They
share it, and follow one another as the steps of a user and of an administrator do.
"""
