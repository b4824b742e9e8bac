/*
 * Ping-pong and streaming between two MPI ranks.
 *
 * Usage: mpi_bench CORE0 CORE1 [latency|stream SIZE]...
 * Prints one line for each pair of arguments, with the time for one transfer.
 */

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

enum { WINDOW = 64, DATA_TAG = 1, ACK_TAG = 2 };

static const double LEAST_SECONDS = 0.01;

static int rank;
static unsigned char *source, *sink;

/* One repetition. Returns the transfers that it made. */
typedef int (*pattern)(int size);

static void fail(const char *why)
{
	fprintf(stderr, "mpi_bench: %s\n", why);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static int ping_pong(int size)
{
	if (rank == 0)
		MPI_Send(source, size, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD);
	MPI_Recv(sink, size, MPI_BYTE, !rank, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	if (rank == 1)
		MPI_Send(source, size, MPI_BYTE, 0, DATA_TAG, MPI_COMM_WORLD);
	return 2;
}

/* Every receive of a window uses one buffer, as in fabtests and the OSU benchmarks. */
static int stream(int size)
{
	MPI_Request requests[WINDOW];
	MPI_Status statuses[WINDOW];

	for (int i = 0; i < WINDOW; i++) {
		if (rank == 0)
			MPI_Isend(source, size, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
		else
			MPI_Irecv(sink, size, MPI_BYTE, 0, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
	}
	MPI_Waitall(WINDOW, requests, statuses);
	if (rank == 0)
		MPI_Recv(NULL, 0, MPI_BYTE, 1, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	else
		MPI_Send(NULL, 0, MPI_BYTE, 0, ACK_TAG, MPI_COMM_WORLD);
	return WINDOW;
}

/* Doubles the repetitions until they last long enough; the shorter tries are the warm-up. */
static double seconds_per_transfer(pattern run, int size)
{
	run(size);
	for (long repetitions = 1;; repetitions *= 2) {
		long transfers = 0;

		memset(sink, 0, size);
		MPI_Barrier(MPI_COMM_WORLD);
		double start = MPI_Wtime();
		for (long i = 0; i < repetitions; i++)
			transfers += run(size);
		double seconds = MPI_Wtime() - start;

		/* Both ranks have the same source. */
		if ((rank == 1 || run == ping_pong) && memcmp(sink, source, size))
			fail("wrong payload");
		MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
		if (seconds >= LEAST_SECONDS)
			return seconds / transfers;
	}
}

static void measure(const char *name, int size)
{
	pattern run = !strcmp(name, "latency") ? ping_pong : !strcmp(name, "stream") ? stream : NULL;

	if (!run || size <= 0)
		fail("a row is `latency` or `stream`, then a size");
	if (posix_memalign((void **) &source, 4096, size) || posix_memalign((void **) &sink, 4096, size))
		fail("out of memory");
	for (int i = 0; i < size; i++)
		source[i] = 1 + i % 251;

	double seconds = seconds_per_transfer(run, size);
	if (rank == 0)
		printf("microseconds %.5f\n", seconds * 1e6);
	free(source);
	free(sink);
}

int main(int argc, char **argv)
{
	int ranks;
	cpu_set_t core;

	/* A rank that outlived a killed launcher would spin for ever. */
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (ranks != 2 || argc < 3 || argc % 2 == 0)
		fail("usage, with two ranks: mpi_bench CORE0 CORE1 [latency|stream SIZE]...");
	CPU_ZERO(&core);
	CPU_SET(atoi(argv[1 + rank]), &core);
	if (sched_setaffinity(0, sizeof core, &core))
		fail("cannot run on that core");
	for (int i = 3; i < argc; i += 2)
		measure(argv[i], atoi(argv[i + 1]));
	MPI_Finalize();
	return 0;
}
