"""WireGuard keys for the tests' networks. The public ones are what `wg pubkey` makes of the private ones."""

import base64
import hashlib

PUBLIC = (
    "5QDqseoi/ulZ64GK94u/Yb65bY9rh2NtOBN1bdYcs20=",
    "H77Pzt5WNqQGYAvjq4uN2MCH+IUJEO8Ivl5kulzl9QM=",
    "7NHLi7Wi0L7TA7dTpCH/2/IGsq3dSMdiJ4NPB8n7PQA=",
    "v9e7hrrRMoreSR+EQi+g2JmmMvRHeOrM2ltyWI+mCH4=",
    "xsku8ORzemVxlnjsXWAsnE4h9dZss56c71DdOYBcu1U=",
    "MLR3Z/aPhf8YNjbY4u+E34kWTYJpZ2A0s7xn6JmqnEc=",
)
PRIVATE = tuple(base64.b64encode(hashlib.sha256(bytes([n])).digest()).decode() for n in range(len(PUBLIC)))
