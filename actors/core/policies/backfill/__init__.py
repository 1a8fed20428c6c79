"""`raykorn.reservation`: the first blocked ask books its room, and others pass only if harmless.

`horizon` works out when and where, a `booking` judges who may pass, `bookings` says whom each
binds, and `order` who holds one.
"""
