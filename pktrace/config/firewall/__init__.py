"""What a namespace's firewall does with a packet: yes, no or cannot tell.

The collector calls `listings.read`. The analysis gives that to `evaluator.Firewall`, and walks a
`packet.Passage` through it.
"""
