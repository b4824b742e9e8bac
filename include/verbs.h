/* bindgen's input for src/sys/verbs.rs. */
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
