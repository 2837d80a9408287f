#!/bin/sh
# Stands in for ssh: runs a command in the namespace that plays the second host. MPI tells hosts
# apart by name, so that gets a name of its own.
while [ "${1#-}" != "$1" ]; do shift; done
shift
exec ip netns exec "$SECOND_HOST" unshare --uts sh -c "hostname $SECOND_HOST; $*"
