/* A stand-in for llama-server: holds the port and the model, and hands each connection to server.py.
 *
 * The harness examines the process that listens: its name, its executable and its mapped files. A script would show
 * Python's. server.py ends when its socket to this process closes, so it never outlives this process.
 */
#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common.h"

static volatile sig_atomic_t stopping;

static void stop(int number) { stopping = number; }

/* Return a listening socket, and write the port that it got to `bound`. */
static int listen_on(const char *host, const char *port, char bound[static 8]) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    if (getaddrinfo(host, port, &hints, &found)) die(host);
    int yes = 1, listener = socket(found->ai_family, SOCK_STREAM, 0);
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (bind(listener, found->ai_addr, found->ai_addrlen) || listen(listener, 64)) die("couldn't bind HTTP server socket");
    getsockname(listener, (struct sockaddr *)&address, &size);
    getnameinfo((struct sockaddr *)&address, size, NULL, 0, bound, 8, NI_NUMERICSERV);
    return listener;
}

/* Pass a connection on. It stays open here until the script has it, since macOS can drop a socket in transit. */
static void hand_over(int channel, int connection) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    char byte = 'c';
    struct iovec data = {.iov_base = &byte, .iov_len = 1};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &connection, sizeof connection);
    if (sendmsg(channel, &message, 0) < 0 || read(channel, &byte, 1) != 1) stopping = 1;
    close(connection);
}

static void run_script(int argc, char **argv, const char *port) {
    const char *own[] = {
        PYTHON, "-I", "-S", SERVER_SCRIPT, CAPTURES, choose_log(argv), setting("STAND_IN_REPLY", DEFAULT_REPLY), COMMIT, port,
    };
    size_t count = sizeof own / sizeof *own;
    char **all = calloc(count + argc, sizeof *all);
    memcpy(all, own, sizeof own);
    memcpy(all + count, argv + 1, argc * sizeof *all);
    execv(PYTHON, all);
    die(PYTHON);
}

int main(int argc, char **argv) {
    answer_queries(argv, "server");
    const char *fault = setting("STAND_IN_SERVER", "");
    if (!strcmp(fault, "load")) raise(SIGSEGV);
    map_model(option(argv, "-m", "--model", ""));
    char port[8];
    int listener = listen_on(option(argv, "--host", "--host", "127.0.0.1"), option(argv, "--port", "--port", "0"), port);
    int channel[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, channel)) die("socketpair");
    if (!fork()) {
        close(listener);
        close(channel[0]);
        dup2(channel[1], STDIN_FILENO);
        run_script(argc, argv, port);
    }
    close(channel[1]);
    signal(SIGTERM, strcmp(fault, "deaf") ? stop : SIG_IGN);
    signal(SIGINT, stop);
    signal(SIGPIPE, SIG_IGN);

    struct pollfd watched[] = {{.fd = listener, .events = POLLIN}, {.fd = channel[0], .events = POLLIN}};
    while (!stopping) {
        if (poll(watched, 2, 200) <= 0) continue;
        if (watched[1].revents) return 1; /* the script has crashed */
        int connection = accept(listener, NULL, NULL);
        if (connection >= 0) hand_over(channel[0], connection);
    }
    close(listener);
    if (write(channel[0], "q", 1) == 1) wait(NULL);
    if (!strcmp(fault, "stop")) raise(SIGSEGV);
    return 0;
}
