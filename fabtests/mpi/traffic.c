/* Messages, collectives, puts and gets between all ranks, at sizes for every data path. Each byte is checked. */

#include <string.h>

#include "check.h"

enum { LARGEST = (1 << 20) + 3, TAG = 7, UNUSED_TAG = 8 };

static const int SIZES[] = { 0, 1, 500, 4001, 30000, 200000, LARGEST };

/* Each has one block of the current size for every rank. */
static unsigned char *out, *in;
static MPI_Request *requests;
static MPI_Status *statuses;

static unsigned char byte_at(int from, int to, int offset)
{
	return 1 + (from * 31 + to * 7 + offset) % 251;
}

static void prepare(int size)
{
	for (int to = 0; to < ranks; to++)
		for (int i = 0; i < size; i++)
			out[to * size + i] = byte_at(rank, to, i);
	memset(in, 0, ranks * size);
}

static int holds(const unsigned char *block, int from, int to, int size)
{
	for (int i = 0; i < size; i++)
		if (block[i] != byte_at(from, to, i))
			return 0;
	return 1;
}

static int all_arrived(int size)
{
	for (int from = 0; from < ranks; from++)
		if (!holds(in + from * size, from, rank, size))
			return 0;
	return 1;
}

static void posted_receives(int size)
{
	for (int from = 0; from < ranks; from++)
		MPI_Irecv(in + from * size, size, MPI_BYTE, from, TAG, MPI_COMM_WORLD, &requests[from]);
	MPI_Barrier(MPI_COMM_WORLD);
	for (int to = 0; to < ranks; to++)
		MPI_Ssend(out + to * size, size, MPI_BYTE, to, TAG, MPI_COMM_WORLD);
	MPI_Waitall(ranks, requests, statuses);
	CHECK(all_arrived(size));
}

static void send_to_all(int size)
{
	for (int to = 0; to < ranks; to++)
		MPI_Isend(out + to * size, size, MPI_BYTE, to, TAG, MPI_COMM_WORLD, &requests[to]);
}

static void wildcard_receives(int size)
{
	unsigned char *block = malloc(size + 1);
	MPI_Status status;

	CHECK(block != NULL);
	send_to_all(size);
	for (int i = 0; i < ranks; i++) {
		MPI_Recv(block, size + 1, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
		CHECK(status.MPI_TAG == TAG);
		memcpy(in + status.MPI_SOURCE * size, block, size);
	}
	MPI_Waitall(ranks, requests, statuses);
	CHECK(all_arrived(size));
	free(block);
}

static void probed_messages(int size)
{
	MPI_Message message;
	MPI_Status status;
	int length;

	send_to_all(size);
	for (int i = 0; i < ranks; i++) {
		MPI_Mprobe(MPI_ANY_SOURCE, TAG, MPI_COMM_WORLD, &message, &status);
		MPI_Get_count(&status, MPI_BYTE, &length);
		CHECK(length == size);
		MPI_Mrecv(in + status.MPI_SOURCE * size, size, MPI_BYTE, &message, MPI_STATUS_IGNORE);
	}
	MPI_Waitall(ranks, requests, statuses);
	CHECK(all_arrived(size));
}

static void collectives(int size)
{
	int sum;

	MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
	CHECK(all_arrived(size));
	MPI_Bcast(out, size, MPI_BYTE, ranks - 1, MPI_COMM_WORLD);
	CHECK(holds(out, ranks - 1, 0, size));
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	CHECK(sum == ranks * (ranks - 1) / 2);
}

static void puts_and_gets(int size)
{
	MPI_Win window;

	MPI_Win_create(in, ranks * size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_fence(0, window);
	for (int to = 0; to < ranks; to++)
		MPI_Put(out + to * size, size, MPI_BYTE, to, rank * size, size, MPI_BYTE, window);
	MPI_Win_fence(0, window);
	CHECK(all_arrived(size));

	memset(out, 0, ranks * size);
	for (int to = 0; to < ranks; to++)
		MPI_Get(out + to * size, size, MPI_BYTE, to, rank * size, size, MPI_BYTE, window);
	MPI_Win_fence(0, window);
	for (int to = 0; to < ranks; to++)
		CHECK(holds(out + to * size, rank, to, size));
	MPI_Win_free(&window);
}

static void cancelled_receive(void)
{
	MPI_Status status;
	int cancelled;

	MPI_Irecv(in, 1, MPI_BYTE, MPI_ANY_SOURCE, UNUSED_TAG, MPI_COMM_WORLD, requests);
	MPI_Cancel(requests);
	MPI_Wait(requests, &status);
	MPI_Test_cancelled(&status, &cancelled);
	CHECK(cancelled);
}

int main(int argc, char **argv)
{
	void (*const steps[])(int) = { posted_receives, wildcard_receives, probed_messages, collectives, puts_and_gets };

	start(&argc, &argv);
	out = calloc(ranks, LARGEST);
	in = calloc(ranks, LARGEST);
	requests = calloc(ranks, sizeof *requests);
	statuses = calloc(ranks, sizeof *statuses);
	CHECK(out && in && requests && statuses);
	for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
		for (size_t i = 0; i < sizeof SIZES / sizeof *SIZES; i++) {
			prepare(SIZES[i]);
			steps[step](SIZES[i]);
			/* Keeps the next round's messages from this round's wildcards. */
			MPI_Barrier(MPI_COMM_WORLD);
		}
	}
	cancelled_receive();
	return finish();
}
