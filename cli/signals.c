/* Signals that would otherwise end the command without a message, or leave a file behind. */
#include "cli/cli.h"

#include "io/output.h"

#include <pthread.h>
#include <unistd.h>

static pthread_t main_thread;

static void on_signal(int number, void (*handler)(int))
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigaction(number, &action, NULL);
}

void cli_catch_interrupts(void (*handler)(int))
{
    for (const int *number = (const int[]){MOEBIT_INTERRUPTS, 0}; *number; number++) {
        struct sigaction old;
        if (sigaction(*number, NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            on_signal(*number, handler);
    }
}

/* The main thread holds interrupts off while it finishes a file. Workers must not take them then.
 */
static void end_on_the_main_thread(int number)
{
    if (pthread_equal(pthread_self(), main_thread))
        on_signal(number, SIG_DFL);
    pthread_kill(main_thread, number);
}

/* Inputs are mapped, so this is how a failed read arrives. */
static void report_lost_input(int number)
{
    static const char message[] = "moebit: a file was cut short or lost while it was being read\n";
    (void)number;
    (void)!write(STDERR_FILENO, message, sizeof message - 1);
    _exit(CLI_BAD_INPUT);
}

void cli_prepare_signals(void)
{
    main_thread = pthread_self();
    cli_catch_interrupts(end_on_the_main_thread);
    on_signal(SIGBUS, report_lost_input);
    on_signal(SIGXFSZ, SIG_IGN); /* a file size limit then fails the write, which is reported */
}
