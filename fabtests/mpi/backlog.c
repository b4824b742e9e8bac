/*
 * Legal programs that keep more operations waiting than a provider's queues hold. An MPI library repeats a call that
 * gives -FI_EAGAIN for ever, so each of these hangs or stalls if a limit can be lifted only by the other rank.
 */

#include <string.h>
#include <unistd.h>

#include "check.h"

enum { BULK, AWAITED };

static void *allocate(size_t size)
{
	void *memory = malloc(size);

	CHECK(memory != NULL);
	return memory;
}

static void receives_before_their_sends(int count)
{
	MPI_Request *requests = allocate(count * sizeof(*requests));
	int *values = allocate(count * sizeof(*values));

	for (int i = 0; rank == 1 && i < count; i++)
		MPI_Irecv(&values[i], 1, MPI_INT, 0, BULK, MPI_COMM_WORLD, &requests[i]);
	MPI_Barrier(MPI_COMM_WORLD);
	for (int i = 0; i < count; i++) {
		if (rank == 0) {
			MPI_Send(&i, 1, MPI_INT, 1, BULK, MPI_COMM_WORLD);
		} else if (rank == 1) {
			MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
			CHECK(values[i] == i);
		}
	}
	free(values);
	free(requests);
}

/* Message i is the bytes of one pattern from offset i. */
static void unmatched_sends_before_the_awaited_one(int count, int size)
{
	MPI_Request *requests = allocate(count * sizeof(*requests));
	unsigned char *pattern = allocate(count + size), *received = allocate(size);

	for (int i = 0; i < count + size; i++)
		pattern[i] = (i * 2654435761u) >> 24;
	if (rank == 0) {
		for (int i = 0; i < count; i++)
			MPI_Isend(pattern + i, size, MPI_BYTE, 1, BULK, MPI_COMM_WORLD, &requests[i]);
		MPI_Send(&count, 1, MPI_INT, 1, AWAITED, MPI_COMM_WORLD);
		for (int i = 0; i < count; i++)
			MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
	} else if (rank == 1) {
		int announced = 0;

		MPI_Recv(&announced, 1, MPI_INT, 0, AWAITED, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		CHECK(announced == count);
		for (int i = 0; i < count; i++) {
			MPI_Recv(received, size, MPI_BYTE, 0, BULK, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			CHECK(memcmp(received, pattern + i, size) == 0);
		}
	}
	free(received);
	free(pattern);
	free(requests);
}

/* The receiver makes no MPI call until a file shows that all the sends have been posted. */
static void sends_to_a_rank_that_computes(const char *file)
{
	enum { COUNT = 1000, SIZE = 900 };
	static char messages[COUNT][SIZE];
	static MPI_Request requests[COUNT];

	if (rank == 0)
		unlink(file);
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0) {
		/* Long enough for the other rank to have left the barrier. */
		usleep(100000);
		for (int i = 0; i < COUNT; i++) {
			memset(messages[i], i, SIZE);
			MPI_Isend(messages[i], SIZE, MPI_BYTE, 1, BULK, MPI_COMM_WORLD, &requests[i]);
		}
		FILE *posted = fopen(file, "w");

		CHECK(posted != NULL && fclose(posted) == 0);
		for (int i = 0; i < COUNT; i++)
			MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
	} else if (rank == 1) {
		for (int waited = 0; access(file, F_OK) != 0; waited++) {
			CHECK(waited < 3000);
			usleep(10000);
		}
		for (int i = 0; i < COUNT; i++) {
			MPI_Recv(messages[i], SIZE, MPI_BYTE, 0, BULK, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			CHECK(messages[i][0] == (char) i && messages[i][SIZE - 1] == (char) i);
		}
	}
}

/* Usage: backlog SCRATCH_FILE [PART], with a part from 1 to 4. */
int main(int argc, char **argv)
{
	start(&argc, &argv);
	CHECK(argc > 1);
	int part = argc > 2 ? atoi(argv[2]) : 0;

	if (part == 0 || part == 1)
		receives_before_their_sends(5000);
	if (part == 0 || part == 2)
		unmatched_sends_before_the_awaited_one(2000, 70000);
	if (part == 0 || part == 3)
		unmatched_sends_before_the_awaited_one(80000, 4000);
	if (part == 0 || part == 4)
		sends_to_a_rank_that_computes(argv[1]);
	return finish();
}
