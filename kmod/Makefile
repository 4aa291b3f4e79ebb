# SPDX-License-Identifier: GPL-2.0-only
# For building in place. `pktrace kmod build` and DKMS call kbuild themselves.
HEADERS ?= /lib/modules/$(shell uname -r)/build

.PHONY: modules clean
modules clean:
	$(MAKE) -C $(HEADERS) M=$(CURDIR) $@
