// Checked allreduces of oneCCL between two processes, which meet through a pipe.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include <oneapi/ccl.hpp>

// The static library calls Intel's tracing interface through these, unless they are null.
extern "C" {
void *__itt_domain_create_ptr__3_0, *__itt_event_create_ptr__3_0, *__itt_event_end_ptr__3_0, *__itt_event_start_ptr__3_0,
	*__itt_metadata_add_ptr__3_0, *__itt_string_handle_create_ptr__3_0, *__itt_task_begin_ptr__3_0,
	*__itt_task_end_ptr__3_0, *__itt_thread_set_name_ptr__3_0;
}

static bool sums_are_right(int rank, const ccl::communicator &both)
{
	for (size_t count = 1; count <= 1 << 21; count *= 8) {
		std::vector<int> given(count), sums(count, -1);

		for (size_t i = 0; i < count; i++)
			given[i] = i % 1000 * (rank + 1);
		ccl::allreduce(given.data(), sums.data(), count, ccl::reduction::sum, both).wait();
		for (size_t i = 0; i < count; i++)
			if (sums[i] != int(i % 1000 * 3))
				return false;
	}
	return true;
}

int main()
{
	int ends[2], status = 0;
	ccl::kvs::address_type address;
	ccl::shared_ptr_class<ccl::kvs> store;

	if (pipe(ends))
		return 1;
	const int rank = fork() == 0;

	setenv("CCL_LOCAL_RANK", rank ? "1" : "0", 1);
	setenv("CCL_LOCAL_SIZE", "2", 1);
	ccl::init();
	if (rank == 0) {
		store = ccl::create_main_kvs();
		address = store->get_address();
		if (write(ends[1], address.data(), address.size()) != ssize_t(address.size()))
			return 1;
	} else if (read(ends[0], address.data(), address.size()) == ssize_t(address.size())) {
		store = ccl::create_kvs(address);
	}
	const auto both = ccl::create_communicator(2, rank, store);

	if (!sums_are_right(rank, both))
		return 1;
	ccl::barrier(both).wait();
	if (rank == 0 && wait(&status) > 0 && status == 0)
		puts("2 ranks passed");
	return status != 0;
}
