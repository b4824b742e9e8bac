/* hang HOW FOLDER: two ranks that never finish. Each first writes its process id to FOLDER/RANK. */

#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

enum { SENT = 0x2a, AWAITED = 0x2b, NEVER = 0x2c };

static char buffer[4 << 20];

static void send_to_other(int size, int tag)
{
	MPI_Send(buffer, size, MPI_BYTE, 1 - rank, tag, MPI_COMM_WORLD);
}

static void receive_from_other(int tag)
{
	MPI_Recv(buffer, sizeof(buffer), MPI_BYTE, 1 - rank, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void write_id(const char *folder)
{
	char path[4096];
	FILE *file;

	snprintf(path, sizeof(path), "%s/%d", folder, rank);
	CHECK((file = fopen(path, "w")) != NULL);
	fprintf(file, "%d\n", getpid());
	fclose(file);
}

int main(int argc, char **argv)
{
	start(&argc, &argv);
	CHECK(argc == 3 && ranks == 2);
	const char *how = argv[1];

	MPI_Barrier(MPI_COMM_WORLD);
	write_id(argv[2]);
	if (!strcmp(how, "tag") && rank == 0) {
		send_to_other(8, SENT);
		receive_from_other(NEVER);
	} else if (!strcmp(how, "stopped") && rank == 0) {
		raise(SIGSTOP);
	} else if (!strcmp(how, "computing")) {
		for (volatile int forever = rank == 0; forever;)
			;
		send_to_other(sizeof(buffer), SENT);
	} else if (!strcmp(how, "flood") && rank == 0) {
		for (;;)
			send_to_other(4000, SENT);
	} else if (!strcmp(how, "flowing")) {
		for (;;)
			MPI_Barrier(MPI_COMM_WORLD);
	} else {
		receive_from_other(AWAITED);
	}
	return finish();
}
