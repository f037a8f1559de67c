// A lockfuzz driver. It reads one call a line, and answers each with one line: yes, no, or error and a text.
// Put your own lock in acquire and release. Print anything else to System.err.
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.RandomAccessFile;

class LockDriver {
    static String path;
    static RandomAccessFile held;

    // It returns false if the lock is busy.
    static boolean acquire() throws IOException {
        if (held != null) return false; // To close a second descriptor of the file would give the lock up.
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
        // The first line declares what the lock has, as in {"lease_seconds": 30, "calls": ["held"]}.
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
