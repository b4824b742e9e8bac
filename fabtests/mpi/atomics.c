/* All ranks update rank 0's memory at once, in the ways that an MPI library hands to fi_atomic and its kin. */

#include <stdint.h>
#include <string.h>

#include "check.h"

enum { ROUNDS = 100, CELLS = 64 };

static MPI_Win window;

/* MPICH emulates atomics by messages unless the provider has every operation that the window may be asked for. */
static void open_window(void *memory, size_t length, int unit, const char *operations)
{
	MPI_Info info;

	MPI_Info_create(&info);
	MPI_Info_set(info, "which_accumulate_ops", operations);
	MPI_Win_create(memory, length, unit, info, MPI_COMM_WORLD, &window);
	MPI_Info_free(&info);
	MPI_Win_lock_all(0, window);
}

static void close_window(void)
{
	MPI_Win_unlock_all(window);
	MPI_Win_free(&window);
}

static void no_sum_is_lost(void)
{
	double sums[CELLS] = { 0 }, terms[CELLS];

	for (int i = 0; i < CELLS; i++)
		terms[i] = i + 0.5;
	open_window(sums, sizeof sums, sizeof *sums, "sum");
	for (int round = 0; round < ROUNDS; round++)
		MPI_Accumulate(terms, CELLS, MPI_DOUBLE, 0, 0, CELLS, MPI_DOUBLE, MPI_SUM, window);
	close_window();
	for (int i = 0; i < CELLS; i++)
		CHECK(sums[i] == (rank ? 0 : terms[i] * ROUNDS * ranks));
}

static void each_ticket_is_drawn_once(void)
{
	int64_t next = 0, one = 1, mine[ROUNDS], *all = calloc(ranks, sizeof mine);
	char *drawn = calloc(ranks, ROUNDS);

	CHECK(all && drawn);
	open_window(&next, sizeof next, sizeof next, "sum");
	for (int round = 0; round < ROUNDS; round++)
		MPI_Fetch_and_op(&one, &mine[round], MPI_INT64_T, 0, 0, MPI_SUM, window);
	close_window();
	MPI_Allgather(mine, ROUNDS, MPI_INT64_T, all, ROUNDS, MPI_INT64_T, MPI_COMM_WORLD);
	for (int i = 0; i < ranks * ROUNDS; i++)
		CHECK(all[i] >= 0 && all[i] < ranks * ROUNDS && !drawn[all[i]]++);
	free(all);
	free(drawn);
}

static void each_swap_has_one_winner(void)
{
	int64_t owners[ROUNDS] = { 0 }, before[ROUNDS], nobody = 0, me = rank + 1;

	open_window(owners, sizeof owners, sizeof *owners, "cswap");
	for (int i = 0; i < ROUNDS; i++)
		MPI_Compare_and_swap(&me, &nobody, &before[i], MPI_INT64_T, 0, i, window);
	close_window();
	MPI_Bcast(owners, ROUNDS, MPI_INT64_T, 0, MPI_COMM_WORLD);
	for (int i = 0; i < ROUNDS; i++)
		CHECK(owners[i] != nobody && before[i] == (owners[i] == me ? nobody : owners[i]));
}

int main(int argc, char **argv)
{
	start(&argc, &argv);
	no_sum_is_lost();
	each_ticket_is_drawn_once();
	if (argc < 2 || strcmp(argv[1], "--no-swap"))
		each_swap_has_one_winner();
	return finish();
}
