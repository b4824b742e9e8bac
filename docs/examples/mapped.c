/*
 * Allocates memory that peers on this host map, and counts in it with atomics that need no target.
 * To stay short, the endpoint is its own peer.
 *
 *	cc -o mapped mapped.c -I PREFIX/include -lfabric
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_ext_weft.h>

#define CHECK(call) check(call, #call)

enum { TURNS = 1000, KEY = 7 };

static ssize_t check(ssize_t status, const char *call)
{
	if (status < 0 && status != -FI_EAGAIN) {
		fprintf(stderr, "%s: %s\n", call, fi_strerror(-status));
		exit(1);
	}
	return status;
}

int main(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_CONTEXT };
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_cq *cq;
	struct fid_av *av;
	struct fid_ep *ep;
	struct fid_mr *mr;
	struct fi_weft_memory_ops_v1 *memory;
	struct fi_cq_entry entry;
	char name[FI_NAME_MAX];
	size_t name_length = sizeof name;
	fi_addr_t peer;
	uint64_t *counter, one = 1, before;

	hints->caps = FI_ATOMIC;
	hints->ep_attr->type = FI_EP_RDM;
	hints->fabric_attr->prov_name = strdup("weft");
	CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_cq_open(domain, &cq_attr, &cq, NULL));
	CHECK(fi_av_open(domain, &av_attr, &av, NULL));
	CHECK(fi_endpoint(domain, info, &ep, NULL));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK(fi_ep_bind(ep, &av->fid, 0));
	CHECK(fi_enable(ep));

	CHECK(fi_open_ops(&domain->fid, FI_WEFT_MEMORY_OPS_V1, 0, (void **) &memory, NULL));
	CHECK(memory->alloc(domain, sizeof *counter, 0, (void **) &counter));
	CHECK(fi_mr_reg(domain, counter, sizeof *counter, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL));
	CHECK(fi_getname(&ep->fid, name, &name_length));
	CHECK(fi_av_insert(av, name, 1, &peer, 0, NULL));

	for (int i = 0; i < TURNS; i++) {
		while (CHECK(fi_fetch_atomic(ep, &one, 1, NULL, &before, NULL, peer, 0, KEY, FI_UINT64, FI_SUM, NULL)))
			CHECK(fi_cq_read(cq, NULL, 0));
		while (CHECK(fi_cq_read(cq, &entry, 1)) != 1)
			;
	}
	printf("the counter went from %llu to %llu\n", (unsigned long long) before, (unsigned long long) *counter);

	CHECK(fi_close(&ep->fid));
	CHECK(fi_close(&mr->fid));
	CHECK(memory->free(domain, counter));
	CHECK(fi_close(&av->fid));
	CHECK(fi_close(&cq->fid));
	CHECK(fi_close(&domain->fid));
	CHECK(fi_close(&fabric->fid));
	fi_freeinfo(info);
	fi_freeinfo(hints);
	return 0;
}
