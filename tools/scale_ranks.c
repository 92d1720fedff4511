/* Forks the ranks of one job, and prints a line of counts for each. scale.py builds and runs this.
 *
 * usage: scale_ranks STORE_ADDRESS RANKS_PER_HOST FILE_LIMIT NAMESPACE...
 */
#define _GNU_SOURCE
#include <ddpffi.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { kStorePort = 29600, kCalls = 20 };

static atomic_long store_requests;
static atomic_long link_messages;

/* In place of libc's, to count what the library sends. */
ssize_t sendmsg(int socket, const struct msghdr* message, int flags) {
  struct sockaddr_in peer = {0};
  socklen_t size = sizeof peer;
  getpeername(socket, (struct sockaddr*)&peer, &size);
  ++*(peer.sin_family == AF_INET && ntohs(peer.sin_port) == kStorePort ? &store_requests
                                                                       : &link_messages);
  return syscall(SYS_sendmsg, socket, message, flags);
}

static void check(DdpError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", Error_message(error));
  exit(1);
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static long bytes_sent_by_host(void) {
  char line[512];
  long sent = 0;
  FILE* table = fopen("/proc/thread-self/net/dev", "r");
  while (table != NULL && fgets(line, sizeof line, table) != NULL) {
    sscanf(line, " cable: %*d %*d %*d %*d %*d %*d %*d %*d %ld", &sent);
  }
  if (table != NULL) fclose(table);
  return sent;
}

static void run_rank(const char* url, int rank, int size, int file_limit, double start) {
  DdpGroup* group;
  check(PG_NewFromURL(url, rank, size, NULL, &group));
  const double formed = seconds() - start;
  int descriptors = 0;
  for (int number = 0; number < file_limit; ++number) descriptors += fcntl(number, F_GETFD) >= 0;

  check(PG_barrier(group, NULL, NULL));
  const long bytes_before = bytes_sent_by_host();
  const long messages_before = link_messages;
  for (int call = 0; call < kCalls; ++call) {
    float value = 1;
    const DdpTensor tensor = {.data = &value, .dtype = DDP_FLOAT32};
    check(PG_allreduce(group, &tensor, 1, DDP_SUM, NULL, NULL));
    if (value != (float)size) check(Error_New(0, "all_reduce gave a wrong sum"));
  }
  printf("%f %d %ld %f %f\n", formed, descriptors, (long)store_requests,
         (double)(link_messages - messages_before) / kCalls,
         (double)(bytes_sent_by_host() - bytes_before) / kCalls);
  check(PG_barrier(group, NULL, NULL));
  check(PG_Free(group));
}

int main(int count, char** arguments) {
  char url[100];
  snprintf(url, sizeof url, "tcp://%s:%d", arguments[1], kStorePort);
  const int per_host = atoi(arguments[2]);
  const int file_limit = atoi(arguments[3]);
  const int size = per_host * (count - 4);
  const double start = seconds();
  for (int rank = 0; rank < size; ++rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const int host = open(arguments[4 + rank / per_host], O_RDONLY);
    const struct rlimit limit = {file_limit, file_limit};
    if (setns(host, CLONE_NEWNET) != 0 || close(host) != 0 ||
        setrlimit(RLIMIT_NOFILE, &limit) != 0) {
      perror("cannot set up a rank");
      exit(1);
    }
    run_rank(url, rank, size, file_limit, start);
    /* Torch's destructors would take far longer than all that is measured. */
    fflush(stdout);
    _exit(0);
  }
  for (int status; wait(&status) > 0;) {
    if (status != 0) return 1;
  }
}
