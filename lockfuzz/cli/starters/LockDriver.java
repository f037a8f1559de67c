// This program is a lockfuzz driver, through which lockfuzz tests a lock written in Java.
// Replace the bodies of acquire and release with your own lock.
//
// lockfuzz starts the driver once for each worker, and passes a path in a fresh folder as its argument. lockfuzz then
// writes one call per line to standard input, and the driver answers each call with one line on standard output:
//
//     acquire   Answer "yes" once the lock is held, or "no" if it is busy. The call may also wait for the lock.
//     release   Answer "yes" once the lock is released.
//
// A call that fails answers "error" and a message. Standard output is only for these answers, so print anything else
// to System.err. lockfuzz's docs/drivers.md describes the optional calls, such as "held" and "work".
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.RandomAccessFile;

class LockDriver {
    static String path;
    static RandomAccessFile held;

    // Returns true once the lock is held, or false if the lock is busy.
    static boolean acquire() throws IOException {
        // A holder must not open the file again, because closing any descriptor of the file would release the lock.
        if (held != null) return false;
        RandomAccessFile file = new RandomAccessFile(path, "rw");
        try {
            if (file.getChannel().tryLock() != null) held = file;
            return held != null;
        } finally {
            if (held == null) file.close();
        }
    }

    static boolean release() throws IOException {
        RandomAccessFile file = held;
        held = null;
        if (file != null) file.close();
        return true;
    }

    public static void main(String[] arguments) throws IOException {
        path = arguments[0].concat(".lock");
        // The first line of output is a JSON object that declares the lock's properties and any optional calls.
        // An empty object declares nothing. A lease might print {"lease_seconds": 30, "calls": ["held"]}.
        System.out.println("{}");
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in));
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            try {
                boolean ok = switch (line) {
                    case "acquire" -> acquire();
                    case "release" -> release();
                    default -> throw new IllegalArgumentException(line);
                };
                System.out.println(ok ? "yes" : "no");
            } catch (Exception error) {
                System.out.println("error " + error.toString().replace('\n', ' '));
            }
        }
    }
}
