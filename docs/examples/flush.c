/*
 * Writes into a peer's memory with no completion for each write, and waits for them all with one flush.
 * To stay short, the endpoint is its own peer.
 *
 *	cc -o flush flush.c -I PREFIX/include -lfabric
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_ext_weft.h>
#include <rdma/fi_rma.h>

#define CHECK(call) check(call, #call)

enum { WORDS = 1000, KEY = 7 };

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
	struct fi_weft_ops_v1 *weft;
	struct fi_cq_entry entry;
	static uint64_t target[WORDS];
	char name[FI_NAME_MAX];
	size_t name_length = sizeof name;
	fi_addr_t peer;
	uint64_t sum = 0;

	hints->caps = FI_RMA;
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
	CHECK(fi_open_ops(&ep->fid, FI_WEFT_OPS_V1, 0, (void **) &weft, NULL));

	CHECK(fi_mr_reg(domain, target, sizeof target, FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL));
	CHECK(fi_getname(&ep->fid, name, &name_length));
	CHECK(fi_av_insert(av, name, 1, &peer, 0, NULL));

	for (uint64_t i = 0; i < WORDS; i++)
		while (CHECK(fi_inject_write(ep, &i, sizeof i, peer, i * sizeof i, KEY)) == -FI_EAGAIN)
			CHECK(fi_cq_read(cq, NULL, 0));
	CHECK(weft->flush(ep, peer, FI_WEFT_FLUSH_REMOTE, NULL));
	while (CHECK(fi_cq_read(cq, &entry, 1)) != 1)
		;

	for (int i = 0; i < WORDS; i++)
		sum += target[i];
	printf("after the flush, the %d words add up to %llu\n", WORDS, (unsigned long long) sum);

	CHECK(fi_close(&ep->fid));
	CHECK(fi_close(&mr->fid));
	CHECK(fi_close(&av->fid));
	CHECK(fi_close(&cq->fid));
	CHECK(fi_close(&domain->fid));
	CHECK(fi_close(&fabric->fid));
	fi_freeinfo(info);
	fi_freeinfo(hints);
	return 0;
}
