"""The core decides who gets what, where. `partition.py` is the place to start reading.

Each layer imports only those above it in this list:

    model/        what is held: nodes, queues, applications, and the ledger that charges them
    pending/      the index of waiting asks
    policies/     the rules that admit, block and rank asks, behind one interface
    scheduling/   admission, application states, and the loop that grants
    partition.py  one partition's scheduler: messages go in, decisions come out
    history/      events, counts and trace spans about those decisions
    queries/      why, estimates, reports and invariants, which change nothing
    si/           other resource managers
    machine.py    the state machine, which links all of it to the shim
    actor.py      the Ray actor around the machine
"""
