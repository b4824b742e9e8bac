/* What the MPI test programs share. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

#define CHECK(condition) check(condition, #condition, __func__)

static void check(int holds, const char *condition, const char *function)
{
	if (holds)
		return;
	fprintf(stderr, "rank %d, %s: not true: %s\n", rank, function, condition);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static void start(int *argc, char ***argv)
{
	MPI_Init(argc, argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	CHECK(ranks > 1);
}

static int finish(void)
{
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks passed\n", ranks);
	return MPI_Finalize();
}
