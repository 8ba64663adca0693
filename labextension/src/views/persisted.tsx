/** The size of the packages and the home folder that outlast the kernel, and a button that clears them. */

import { deleteIcon } from '@jupyterlab/ui-components';
import React, { useEffect, useState } from 'react';

import { attempt, confirm } from '../actions';
import type { Status } from '../api-types';
import { size } from '../format';
import type { KernelModel } from '../kernel-model';
import { IconButton } from './components';

async function clear(kernel: KernelModel, restart: () => unknown): Promise<void> {
  const body = (
    <p>
      This deletes the packages and the home folder that this project&apos;s kernels keep, and cannot be
      undone. The kernel restarts, and its variables are lost. The project&apos;s files stay as they are.
    </p>
  );
  if (await confirm('Clear what this project keeps?', body, 'Clear and Restart')) {
    await attempt(kernel, 'Could not clear it', async () => {
      await kernel.api.clearPersisted(kernel.id);
      await restart();
    });
  }
}

/** `restart` is given if the kernel belongs to a tab that can restart it. */
export function Persisted(props: {
  kernel: KernelModel;
  status: Status;
  restart?: () => unknown;
}): React.JSX.Element | null {
  const { kernel, status, restart } = props;
  const [found, setFound] = useState<{ id: string; sizes: Record<string, number> | null }>();
  // Measuring walks every file, so it waits until no cell runs.
  const idle = status.state === 'idle';
  useEffect(() => {
    let wanted = true;
    if (idle || found?.id !== kernel.id) {
      kernel.api.persisted(kernel.id).then(
        ({ sizes }) => wanted && setFound({ id: kernel.id, sizes }),
        () => undefined, // The status shows that the sandbox or the server has gone.
      );
    }
    return () => {
      wanted = false;
    };
  }, [kernel, status.started, idle && status.disk]);
  if (found?.id !== kernel.id || !found.sizes) {
    return null;
  }
  const parts = Object.entries(found.sizes).map(([part, bytes]) => `${part} ${size(bytes)}`);
  return (
    <>
      <dt>Kept</dt>
      <dd data-fact="Kept">
        <span className="jp-Sandbox-fill">{parts.join(', ')}</span>
        {restart && (
          <IconButton
            icon={deleteIcon}
            label="Clear what this project keeps"
            onClick={() => clear(kernel, restart)}
          />
        )}
      </dd>
    </>
  );
}
