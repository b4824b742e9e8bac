/* SPDX-License-Identifier: BSD-2-Clause */

/*
 * Weft's extensions to libfabric: flush, counts for each data path, and memory that peers map.
 *
 *	struct fi_weft_ops_v1 *weft;
 *	fi_open_ops(&ep->fid, FI_WEFT_OPS_V1, 0, (void **) &weft, NULL);
 *
 * Other providers, and names of versions that this build lacks, answer -FI_ENOSYS.
 * A version's table never changes. It is static: do not free it.
 */

#ifndef FI_EXT_WEFT_H
#define FI_EXT_WEFT_H

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ep_attr.protocol of RDM endpoints: FI_PROV_SPECIFIC | 'W'. The drop-in shm gives FI_PROTO_SHM. */
#define FI_WEFT_PROTOCOL 0x80000057U

/* addr_format of Weft's own addresses, which are opaque, and their length. */
#define FI_WEFT_ADDR_FORMAT 0x80000057U
#define FI_WEFT_ADDR_SIZE 48

#define FI_WEFT_OPS_V1 "weft_ops_v1"

enum fi_weft_flush {
	/* Every earlier transmit operation has ended, so its buffers are reusable. */
	FI_WEFT_FLUSH_LOCAL = 1,
	/*
	 * As LOCAL, and the target has executed every earlier write and atomic and
	 * taken in every earlier message. The target has to make progress for that.
	 */
	FI_WEFT_FLUSH_REMOTE = 2,
	/*
	 * Every earlier transmit operation that has not ended does so now, with
	 * FI_ECANCELED. It may have taken effect at the target, in whole or in part.
	 * The peer stays reachable. Receives are not affected: use fi_cancel.
	 */
	FI_WEFT_FLUSH_CANCEL = 3,
};

/* Operations that this endpoint posted and whose data took one path. */
struct fi_weft_path_stats {
	uint64_t messages;
	uint64_t bytes;
};

struct fi_weft_ops_v1 {
	size_t size;

	/*
	 * Starts a flush towards dest_addr, or towards all peers for FI_ADDR_UNSPEC.
	 * It ends with one entry in the transmit completion queue, behind those of the
	 * operations that it covers, with op_context set to context and no flags. That
	 * is an error entry if a peer failed or a remote flush finds that a write was
	 * refused. Selective completion does not suppress it, and no counter counts it.
	 *
	 * Returns 0, -FI_EINVAL, -FI_EOPBADSTATE, -FI_ENOCQ, or the error of a peer
	 * that is known to be gone. A full transmit queue does not refuse it.
	 */
	ssize_t (*flush)(struct fid_ep *ep, fi_addr_t dest_addr,
			 enum fi_weft_flush kind, void *context);

	/*
	 * Reads the counts of one path: "inline", "inject", "cma", "sar", "mmap" or
	 * "mapped" in shared memory, "verbs_send" or "verbs_rdma" on an RDMA device, or
	 * "tcp". Returns 0, or -FI_EINVAL for another name.
	 */
	int (*path_stats)(struct fid_ep *ep, const char *path,
			  struct fi_weft_path_stats *stats);
};

/* For fi_open_ops on a domain. */
#define FI_WEFT_MEMORY_OPS_V1 "weft_memory_ops_v1"

/*
 * Ordinary memory, to register with fi_mr_reg as usual, which peers on this host
 * map. Their writes, reads and atomics on it are plain loads and stores.
 */
struct fi_weft_memory_ops_v1 {
	size_t size;

	/*
	 * Allocates len zeroed bytes that start on a page. flags has to be 0. It takes
	 * the pages at once, and one file descriptor. A forked child shares the memory.
	 * The domain does not close until it is freed.
	 *
	 * Returns 0, -FI_EINVAL, -FI_EBADFLAGS, or -FI_ENOMEM.
	 */
	int (*alloc)(struct fid_domain *domain, size_t len, uint64_t flags, void **buf);

	/*
	 * Returns 0, -FI_EBUSY while a region of this domain has any of the memory,
	 * or -FI_EINVAL if buf is not what alloc gave for this domain.
	 */
	int (*free)(struct fid_domain *domain, void *buf);
};

#ifdef __cplusplus
}
#endif

#endif /* FI_EXT_WEFT_H */
